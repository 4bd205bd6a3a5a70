"""The list of `headrace doctor`'s checks, in the order in which they are shown.

Where the broker enforces a rule at start-up, the check calls the same function.
"""

from headrace_broker.settings import Settings
from headrace_broker.tools.doctor.data import check_data, running_broker
from headrace_broker.tools.doctor.findings import CheckResult
from headrace_broker.tools.doctor.hot import check_hot_tier
from headrace_broker.tools.doctor.network import check_network
from headrace_broker.tools.doctor.process import check_cores, check_file_limit, check_hot_path


def examine(settings: Settings) -> list[CheckResult]:
    running = running_broker(settings)
    return [
        *check_data(settings, running),
        *check_hot_tier(settings),
        check_hot_path(),
        check_cores(settings),
        check_file_limit(settings),
        *check_network(settings, running),
    ]
