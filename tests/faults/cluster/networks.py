"""Where the brokers of a fault test listen: on loopback, or each in a network of its own."""

import ctypes
import os
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

HUB = "10.0.0.254"
_NEW_NETWORK = 0x40000000


class Place(NamedTuple):
    host: str
    ports: tuple[int, ...]
    launcher: tuple[str, ...] = ()


@contextmanager
def loopback(size):
    """Yield etcd's place, then each broker's. No other program is given their ports."""
    with ExitStack() as stack:

        def hold():
            holder = stack.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
            holder.bind(("127.0.0.1", 0))
            return holder.getsockname()[1]

        yield [Place("127.0.0.1", tuple(hold() for _ in range(n))) for n in [2] + [3] * size]


@contextmanager
def namespaces(size):
    """As `loopback`. This thread, and all that it starts, move to a new network with a bridge.

    No namespace has a name, so each ends with the last process in it.
    """
    with ExitStack() as stack:
        home = stack.enter_context(Path(f"/proc/{threading.get_native_id()}/ns/net").open())
        _system("unshare", _NEW_NETWORK)
        stack.callback(_system, "setns", home.fileno(), _NEW_NETWORK)
        _ip((), "link add hub type bridge", *_bringing_up("hub", HUB))
        places = [Place(HUB, (2379, 2380))]
        for number in range(size):
            keeper = stack.enter_context(_keeper())
            launcher = ("nsenter", f"--net=/proc/{keeper.pid}/ns/net")
            places.append(Place(f"10.0.0.{number + 1}", (9092, 9480, 9093), launcher))
            _ip(
                (),
                f"link add to{number} type veth peer name out netns {keeper.pid}",
                f"link set to{number} master hub up",
            )
            _ip(launcher, *_bringing_up("out", places[-1].host))
        yield places


@contextmanager
def dropping(place, name, *matches):
    """Drop the packets that come to a place and fit any of some nftables matches."""
    assert place.launcher, "only a namespace's rules are the test's to change"
    rules = "".join(f"{match} drop; " for match in matches)
    chain = f"chain arriving {{ type filter hook input priority 0; {rules}}}"
    _feed([*place.launcher, "nft", "-f", "-"], f"table ip {name} {{ {chain}; }}")
    try:
        yield
    finally:
        _feed([*place.launcher, "nft", "-f", "-"], f"delete table ip {name}")


def _keeper():
    """A process that holds a new network open until its input ends."""
    command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
    keeper = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert keeper.stdout.readline()
    return keeper


def _bringing_up(device, host):
    return "link set lo up", f"address add {host}/24 dev {device}", f"link set {device} up"


def _ip(launcher, *commands):
    _feed([*launcher, "ip", "-batch", "-"], "\n".join(commands))


def _feed(command, text):
    subprocess.run(command, input=text + "\n", text=True, check=True, timeout=60)


def _system(call, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), call)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{call}: {os.strerror(number)}; run `make cluster-faults`")
