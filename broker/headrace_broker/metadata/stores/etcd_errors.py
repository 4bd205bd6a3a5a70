"""What etcd's error messages mean, and what an operator can do about them."""

from headrace_broker.metadata.stores.store import StoreUnavailable

AUTH_IS_OFF = "authentication is not enabled"
NO_USER = "user name is empty"
_STALE_TOKEN = (
    "invalid auth token",
    "revision of auth store is old",
    "revision in header is old",
    NO_USER,  # Authentication has been turned on since the last login.
)
_REJECTIONS = {
    "authentication failed": "etcd refuses the user or the password; check etcd_user and "
    "etcd_password",
    "permission denied": "etcd denies permission; give etcd_user a role with readwrite on the "
    "keys that begin with etcd_prefix",
    "database space exceeded": "etcd's space quota is spent, so no metadata can change; compact "
    "and defragment etcd or raise --quota-backend-bytes, and then run `etcdctl alarm disarm`",
    "CommonName of client": "with authentication on, etcd's gateway refuses a certificate that has "
    "a common name; give an etcd_cert without one, and etcd_user and etcd_password",
}


class Rejected(StoreUnavailable):
    """An error that every etcd member would give until an operator acts, so it is not retried."""


def needs_login(message: str) -> bool:
    """Say whether etcd refused a call, without executing it, because it had no valid token."""
    return any(each in message for each in _STALE_TOKEN)


def check_rejection(message: str) -> None:
    """Raise `Rejected`, with the cause and the fix, if the message calls for an operator."""
    for said, explanation in _REJECTIONS.items():
        if said in message:
            raise Rejected(explanation)
