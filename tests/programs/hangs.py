"""hangs.py CASE RANK: the cases of hangs.c, for torchrun."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

CASE, BAD, RANK = sys.argv[1], int(sys.argv[2]), int(os.environ["RANK"])
LOCKS = [threading.Lock(), threading.Lock()]
DONE = Path("done")


class Shards(Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if CASE == "loader" and RANK == BAD and index == 3:
            os.mkfifo("shard.tar")
            os.read(os.open("shard.tar", os.O_RDWR), 1)  # loader
        return index


def receive_halo():
    dist.recv(torch.zeros(1), (RANK + 1) % dist.get_world_size())  # receive


def load_mesh():
    os.mkfifo("mesh.h5")
    os.read(os.open("mesh.h5", os.O_RDWR), 1)  # read


def iterate():
    while any(iter(int, 1)):  # loop
        pass


def flush_log(both_hold_one):
    with LOCKS[1]:
        both_hold_one.wait()
        LOCKS[0].acquire()


def update_table():
    both_hold_one = threading.Barrier(2)
    threading.Thread(target=flush_log, args=[both_hold_one]).start()
    with LOCKS[0]:
        both_hold_one.wait()
        LOCKS[1].acquire()  # mutex


def checkpoint():
    signal.raise_signal(signal.SIGSTOP)  # stop


def evaluate():
    while not DONE.exists():
        sum(number * number for number in range(1_000_000))


def wait_for_input():
    while not DONE.exists():
        time.sleep(3 if CASE == "nap" else 0.05)


def exchange():
    values = torch.zeros(32 << 20 if CASE == "transfer" else 1)
    while not values[0]:
        if CASE in ("steady", "straggler"):
            sum(range(10_000_000 if (CASE, RANK) == ("straggler", BAD) else 500_000))
        values[0] = DONE.exists()
        dist.all_reduce(values)


FAULTS = {
    "receive": receive_halo,
    "read": load_mesh,
    "loop": iterate,
    "mutex": update_table,
    "stop": checkpoint,
    "serial": evaluate,
    "nap": wait_for_input,
    "poll": wait_for_input,
}


def solve(step):
    if step == 3 and RANK == BAD and CASE in FAULTS:
        FAULTS[CASE]()
    if step == 3 and CASE in ("transfer", "messages", "steady", "straggler"):
        exchange()
    if step == 3 and RANK == BAD and CASE == "skip":
        return 0
    total = torch.tensor([float(RANK + step)])
    dist.all_reduce(total)  # others
    return total.item()


def main():
    dist.init_process_group("gloo")
    # Gloo pairs the collectives of a group in order, whatever their kind.
    last, total = dist.new_group(), 0
    for step in DataLoader(Shards(), batch_size=None, num_workers=1):
        total += solve(step)
        if step == 2 and RANK == 0:
            Path("hung").touch()
    dist.barrier(last)  # skip
    if RANK == 0:
        print(f"total {total:.0f}")
    dist.destroy_process_group()


main()
