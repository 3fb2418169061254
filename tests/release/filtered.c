// Prints which of the calls that the agent's unit means to filter out are refused. Their arguments
// are nonsense, so one that is let through does nothing, and fails with another error.
#include <errno.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#define TRY(name) \
    if (syscall(SYS_##name, -1L, -1L, -1L, -1L, -1L, -1L) < 0 && errno == EPERM) \
    puts(#name)

int main(void) {
    TRY(ptrace);
    TRY(process_vm_readv);
    TRY(syslog);
    TRY(open_by_handle_at);
}
