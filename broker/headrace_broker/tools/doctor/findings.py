"""The results that `headrace doctor`'s checks report."""

from dataclasses import dataclass
from enum import StrEnum

from headrace.errors import Error


class CheckStatus(StrEnum):
    OK = "ok"
    WARN = "warn"
    """A broker would run, but slowly, or with a risk that the operator may have chosen."""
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
    """A named check, which makes its own `CheckResult`s. All but `ok` must come with a fix."""

    name: str

    def ok(self, found: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.OK, found)

    def warn(self, found: str, fix: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.WARN, found, fix)

    def fail(self, found: str, fix: str) -> CheckResult:
        return CheckResult(self.name, CheckStatus.FAIL, found, fix)

    def refusal(self, error: Error) -> CheckResult:
        """Report an error that start-up would raise. Its message has the form "cause; fix"."""
        cause, _, fix = str(error).partition("; ")
        return self.fail(cause, fix or "change that setting")
