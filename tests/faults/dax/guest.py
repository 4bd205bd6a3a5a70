"""A QEMU guest with a disk and an NVDIMM, which runs this checkout's broker with this Python.

Both devices are files of the host's. Killing QEMU is the guest's power cut: they keep what had
reached them, and the guest's memory, with its page cache and its /dev/shm, is gone.
"""

import os
import re
import shlex
import sys
import uuid

from headrace.units import GIB, MIB
from headrace_bench.harness.process import ServerProcess, free_ports

PATIENCE_S = 600
_NVDIMM_BYTES = 256 * MIB
_DISK_BYTES = 2 * GIB


class Machine:
    """What lasts from one boot to the next. `disk` and `pmem` are where the guest mounts them."""

    def __init__(self, image, folder):
        self.folder = folder
        self.disk, self.pmem = folder / "disk", folder / "pmem"
        self.port, self.http_port = free_ports(2)
        self.is_formatted = False
        self._image = image
        for mount, size_bytes in ((self.disk, _DISK_BYTES), (self.pmem, _NVDIMM_BYTES)):
            mount.mkdir()
            with mount.with_suffix(".img").open("wb") as file:
                file.truncate(size_bytes)
        os.mkfifo(folder / "shell.in")
        (folder / "shell.out").touch()

    def command(self):
        ports = (self.port, self.http_port)
        forwards = ",".join(f"hostfwd=tcp:127.0.0.1:{port}-:{port}" for port in ports)
        backend = f"mem-path={self.pmem}.img,size={_NVDIMM_BYTES},share=on"
        options = [
            ("-machine", "q35,nvdimm=on"),
            ("-accel", "tcg"),
            ("-cpu", "max"),
            ("-m", "1G,slots=1,maxmem=4G"),
            ("-object", f"memory-backend-file,id=pmem,{backend}"),
            ("-device", "nvdimm,memdev=pmem"),
            ("-drive", f"file={self.disk}.img,format=raw,if=virtio"),
            (
                "-virtfs",
                "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap",
            ),
            ("-nic", f"user,model=virtio-net-pci,restrict=on,{forwards}"),
            ("-kernel", self._image.kernel),
            ("-initrd", self._image.initramfs),
            ("-append", "console=ttyS0 quiet panic=-1"),
            ("-serial", "stdio"),
            ("-serial", f"pipe:{self.folder}/shell"),
            ("-display", "none"),
        ]
        qemu = ["qemu-system-x86_64", "-nodefaults", "-no-reboot"]
        qemu += [str(word) for option in options for word in option]
        return ["setpriv", "--pdeathsig", "KILL", *qemu]  # It dies with us, however we die.


class Guest(ServerProcess):
    """One boot. Its `with` block mounts both devices, and ends in a power cut."""

    name = "the guest"

    def __init__(self, machine):
        super().__init__(machine.command(), machine.folder / "console.log")
        self.machine = machine
        self.address = f"127.0.0.1:{machine.port}"

    def __enter__(self):
        machine = self.machine
        try:
            self.wait_for(lambda: "the guest is up" in self.log, "boot", PATIENCE_S)
            for device in () if machine.is_formatted else ("/dev/vda", "/dev/pmem0"):
                self.run(f"chroot /host /sbin/mkfs.ext4 -q -b 4096 {device}")
            machine.is_formatted = True
            self.run(f"mount -t ext4 /dev/vda /host{machine.disk}")
            self.mount_pmem()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *exception):
        self.kill()

    def mount_pmem(self):
        self.run(f"mount -t ext4 -o dax=always /dev/pmem0 /host{self.machine.pmem}")

    def run(self, command, *, status=0):
        """Run a line in the guest's shell, and return what the console showed meanwhile."""
        start, token = len(self.log), uuid.uuid4().hex
        (self.machine.folder / "shell.in").write_text(f"{token} {command}\n")
        ending = re.compile(rf"(.*){token} (\d+)\.", re.DOTALL)
        ended = self.wait_for(lambda: ending.match(self.log, start), f"run {command}", PATIENCE_S)
        assert int(ended[2]) == status, ended[1]
        return ended[1]

    def serve_command(self, **settings):
        machine = self.machine
        settings |= {"data_dir": machine.disk / "data", "hot_size": "8MiB", "host": "0.0.0.0"}
        settings |= {"port": machine.port, "http_port": machine.http_port}
        settings |= {"advertised_address": self.address}
        settings |= {"allow_unauthenticated": "true"}  # QEMU forwards only the host's loopback.
        flags = [f"--set={key}={value}" for key, value in settings.items()]
        return shlex.join(["chroot", "/host", sys.executable, "-Pm", "headrace", "serve", *flags])

    def serve(self, **settings):
        """Start the broker. Should it fail, the guest stops, and with it any wait."""
        self.run(f"({self.serve_command(**settings)} || poweroff -f) &")
        self.wait_for(lambda: "Headrace is ready" in self.log, "start the broker", PATIENCE_S)
