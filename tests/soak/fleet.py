"""A coordinator and its agents, each of which reaches it at an address of its own on loopback."""

import os
import pathlib
import re
import subprocess
import time

NODES = ["n1", "n2", "n3"]
FILLER = "state/recordings/filler"
PORT = 7411


def address_for(node):
    return f"127.0.0.{10 + NODES.index(node)}"


class Fleet:
    def __init__(self):
        self.processes = {}
        os.makedirs("state/recordings")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=256m", "none", "state/recordings"], check=True)
        self.start("serve")
        while not os.path.exists("state/operator.ticket"):
            time.sleep(0.1)
        for node in NODES:
            ticket = pathlib.Path("state/agent.ticket").read_text()
            pathlib.Path(f"{node}.ticket").write_text(ticket.replace("127.0.0.1", address_for(node)))
            self.start(node)
        while self.run("nodes").count(" yes ") < 2 * len(NODES):
            time.sleep(0.1)

    def start(self, name):
        if name == "serve":
            words = f"serve --state state --listen 0.0.0.0:{PORT} --advertise 127.0.0.1"
        else:
            words = f"agent --ticket {name}.ticket --name {name} --state {name} --allow-launch"
        level = {"FLEETPROF_LOG": "info" if name == "serve" else "debug"}
        with open(f"{name}.log", "a") as log:
            command = ["./fleetprof", *words.split()]
            self.processes[name] = subprocess.Popen(command, stderr=log, env=os.environ | level)

    def run(self, *words):
        ticket = {"FLEETPROF_TICKET": "state/operator.ticket"}
        command = ["./fleetprof", *words]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=os.environ | ticket).stdout

    def signal(self, name, number):
        self.processes[name].send_signal(number)

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.wait()

    def lose(self, node, percent):
        drop = f"ip daddr {address_for(node)} numgen random mod 100 <= {percent - 1} drop" if percent else ""
        chain = f"chain input {{ type filter hook input priority 0\n{drop}\n}}"
        rules = f"table ip {node}\ndelete table ip {node}\ntable ip {node} {{\n{chain}\n}}\n"
        subprocess.run(["nft", "-f", "-"], input=rules, text=True, check=True)

    def fill_disk(self):
        with open(FILLER, "wb") as filler:
            subprocess.run(["cat", "/dev/zero"], stdout=filler, stderr=subprocess.DEVNULL, check=False)

    def usage(self):
        """Each process's name, with its resident MiB and its open descriptors."""
        for name, process in self.processes.items():
            resident = re.search(r"VmRSS:\s*(\d+)", pathlib.Path(f"/proc/{process.pid}/status").read_text())
            yield name, (int(resident[1]) / 1024, len(os.listdir(f"/proc/{process.pid}/fd")))

    def sealed_samples(self, node):
        counts = re.findall(r" sealed \S+ samples=(\d+)", pathlib.Path(f"{node}.log").read_text())
        return sum(map(int, counts))
