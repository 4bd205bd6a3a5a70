"""The check of systemd's RemoveIPC, which deletes a user's files in /dev/shm at their last
logout."""

import os
import pwd
import re
from contextlib import suppress
from pathlib import Path

from headrace_broker.tools.doctor.findings import Check, CheckResult

_CHECK = Check("RemoveIPC")
_LAST_SYSTEM_UID = 999
_FOLDERS = ("usr/lib/systemd", "usr/local/lib/systemd", "run/systemd", "etc/systemd")
"""Where logind's settings are. A file in a later folder overrides its namesake in an earlier
one."""
_SETTING = re.compile(r"^[ \t]*RemoveIPC[ \t]*=[ \t]*(\w+)", re.MULTILINE)
_OFF = ("0", "no", "n", "false", "f", "off")


def check_remove_ipc(hot_dir: Path) -> CheckResult:
    uid = os.geteuid()
    try:
        user = pwd.getpwuid(uid).pw_name
    except KeyError:
        user = str(uid)
    return judge_remove_ipc(hot_dir.resolve(), uid=uid, user=user, root=Path("/"))


def judge_remove_ipc(hot_dir: Path, *, uid: int, user: str, root: Path) -> CheckResult:
    if not hot_dir.is_relative_to(Path("/dev/shm").resolve()):
        return _CHECK.ok("it does not reach outside /dev/shm")
    if not (root / "run/systemd/system").is_dir():
        return _CHECK.ok("systemd is not running here")
    if uid <= _LAST_SYSTEM_UID:
        return _CHECK.ok(f"it spares system users, such as {user}")
    if not _is_on(root):
        return _CHECK.ok("it is off")
    if (root / "var/lib/systemd/linger" / user).exists():
        return _CHECK.ok(f"it spares {user}, who lingers")
    return _CHECK.warn(
        f"systemd will delete the hot tier, which stops the broker, when {user} logs out",
        f"run `loginctl enable-linger {user}`, or use the service in deploy/systemd",
    )


def _is_on(root: Path) -> bool:
    def files(pattern: str) -> list[Path]:
        found = {file.name: file for each in _FOLDERS for file in (root / each).glob(pattern)}
        return [found[name] for name in sorted(found)]

    values = ["yes"]
    for file in files("logind.conf") + files("logind.conf.d/*.conf"):
        with suppress(OSError):
            values += _SETTING.findall(file.read_text(errors="replace"))
    return values[-1].lower() not in _OFF
