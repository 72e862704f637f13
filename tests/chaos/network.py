"""A private network: this process holds a bridge, and each worker's namespace plugs into it."""

import functools
import os
import shutil
import subprocess
import sys

from tests.support.cluster import wait_until

UNSHARE = (
    ["unshare", "--net"] if os.geteuid() == 0 else ["unshare", "--user", "--map-root-user", "--net"]
)
# Shared memory would carry KV straight past a partition. A transport that an earlier test opened on
# loopback may have left its choice of devices in the environment.
OVER_TCP = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "all"}
_INSIDE = "CHAOS_IN_OWN_NETWORK"


def can_make_namespaces():
    tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "bridge")))
    probe = [*UNSHARE, "ip", "link", "add", "probe", "type", "bridge"]
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


def enter_own_network(module):
    """Runs this program again in an empty namespace, so that the machine's own is never touched."""
    if not os.environ.get(_INSIDE):
        command = [*UNSHARE, sys.executable, "-m", module, *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_INSIDE: "1"})


def run_inside(*commands, inside=None):
    prefix = ["nsenter", f"--net={inside}"] if inside else []
    for command in commands:
        subprocess.run([*prefix, *command.split()], check=True)


def new_namespace():
    """Returns the process that holds it, which ends when this one does, and its path.

    Call its device eth0: UCX looks for devices in /sys, which shows the machine's own.
    """
    holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
    namespace = f"/proc/{holder.pid}/ns/net"
    wait_until(lambda: os.readlink(namespace) != os.readlink("/proc/self/ns/net"))
    return holder, namespace


class Network:
    def __init__(self):
        assert os.environ.get(_INSIDE)
        self._holders = []
        run_inside(
            "ip link set lo up", "ip link add hub type bridge", "ip addr add 10.77.0.1/24 dev hub"
        )
        run_inside("ip link set hub address 02:00:00:00:77:01 up")

    @functools.cache  # noqa: B019 (a network lives as long as its process)
    def add_host(self, name):
        """Returns the host's address, and the path of its namespace."""
        holder, namespace = new_namespace()
        self._holders.append(holder)
        address = f"10.77.0.{len(self._holders) + 1}"
        run_inside(f"ip link add {name} type veth peer name eth0 netns {holder.pid}")
        run_inside(f"ip link set {name} master hub up")
        setup = ("ip link set lo up", f"ip addr add {address}/24 dev eth0", "ip link set eth0 up")
        run_inside(*setup, inside=namespace)
        # The kernel may take a second to mark it, and UCX uses only the devices that are running.
        show = ["nsenter", f"--net={namespace}", "ip", "link", "show", "eth0"]
        wait_until(lambda: b"state UP" in subprocess.check_output(show))
        return address, namespace

    def unplug(self, name, unplugged):
        """Packets to and from the host vanish, with no error at either end."""
        run_inside(f"ip link set {name} {'nomaster' if unplugged else 'master hub'}")

    def separate(self, names, separated):
        """The hosts still reach the gateways, but not each other."""
        run_inside(
            *(
                f"bridge link set dev {name} isolated {'on' if separated else 'off'}"
                for name in names
            )
        )
