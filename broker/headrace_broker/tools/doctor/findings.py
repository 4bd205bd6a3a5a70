"""What a check reports."""

from dataclasses import dataclass
from enum import StrEnum

from headrace.errors import Error


class CheckStatus(StrEnum):
    OK = "ok"
    WARN = "warn"
    """A broker would run, but slowly, or at a risk that may be meant."""
    FAIL = "fail"
    """A broker would not start, or would not work."""


@dataclass(frozen=True)
class CheckResult:
    check: str
    status: CheckStatus
    found: str
    fix: str | None = None


@dataclass(frozen=True)
class Check:
    """Makes the findings of one subject. All but `ok` must come with a fix."""

    name: str

    def ok(self, found: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.OK, found)

    def warn(self, found: str, fix: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.WARN, found, fix)

    def fail(self, found: str, fix: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.FAIL, found, fix)

    def refusal(self, error: Error) -> CheckResult:
        """Report what a start would raise, whose message is the cause and then the fix."""
        cause, _, fix = str(error).partition("; ")
        return self.fail(cause, fix or "change that setting")
