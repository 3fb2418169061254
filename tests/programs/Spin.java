// Spends a fixed amount of work, about a second, in one compiled method.
public class Spin {
    static int inner(int value) {
        for (int turn = 0; turn < 100000; turn++)
            value = value * 31 + (value >>> 7) + turn;
        return value;
    }

    public static void main(String[] arguments) {
        int value = 1;
        for (int turn = 0; turn < 12000; turn++)
            value = inner(value);
        System.out.println(value);
    }
}
