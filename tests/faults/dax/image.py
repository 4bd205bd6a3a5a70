"""A kernel and an initramfs for the guest, made from Debian 12's packages."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

_MODULES = "virtio_pci virtio_blk virtio_net 9pnet_virtio 9p crc32c_generic ext4 nd_pmem nfit"


class Image(NamedTuple):
    kernel: Path
    initramfs: Path


def build_image(folder):
    """`DAX_PACKAGES` may name a folder with the kernel's and busybox-static's .deb files."""
    unpacked, root = folder / "unpacked", folder / "root"
    for package in Path(os.environ.get("DAX_PACKAGES") or _download(folder)).glob("*.deb"):
        _run("dpkg-deb", "--extract", package, unpacked)

    for name in ("bin", "modules"):
        (root / name).mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("init"), root)
    shutil.copy(unpacked / "bin/busybox", root / "bin")
    modules = {path.stem.replace("-", "_"): path for path in unpacked.rglob("*.ko")}
    for number, path in enumerate(dict.fromkeys(_in_loading_order(_MODULES.split(), modules))):
        shutil.copy(path, root / "modules" / f"{number:02}-{path.name}")

    image = Image(folder / "vmlinuz", folder / "initramfs")
    [kernel] = unpacked.glob("boot/vmlinuz-*")
    kernel.rename(image.kernel)
    shutil.rmtree(unpacked)
    names = "\n".join(str(path.relative_to(root)) for path in sorted(root.rglob("*")))
    _run("cpio", "--create", "--format=newc", "-O", image.initramfs, input=names, cwd=root)
    return image


def _download(folder):
    kernel = re.search(r"Depends: (\S+)", _run("apt-cache", "depends", "linux-image-amd64"))[1]
    _run("apt-get", "download", kernel, "busybox-static", cwd=folder)
    return folder


def _in_loading_order(names, modules):
    for name in names:
        path = modules[name.replace("-", "_")]
        needs = re.search(rb"\0depends=([^\0]*)", path.read_bytes())[1].decode()
        yield from _in_loading_order(filter(None, needs.split(",")), modules)
        yield path


def _run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
