"""The two places where users and ACLs can be edited."""

import secrets
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Protocol

from confluent_kafka import KafkaError, KafkaException
from confluent_kafka import admin as confluent_admin

from headrace.credentials import ITERATIONS, SALT_BYTES
from headrace.errors import InvalidArgument
from headrace.librdkafka import base_config, translate
from headrace.target import Target
from headrace_broker.access.acls import ANY, Acl
from headrace_broker.access.rules import load_rules, store_acls, store_users
from headrace_broker.access.scram import Keys, Mechanism
from headrace_broker.app.claims import claim_folder, require_owner
from headrace_broker.app.opening import open_metadata
from headrace_broker.cluster.admission import read_badge
from headrace_broker.cluster.metadata import MetadataStore
from headrace_broker.tiers.disk import LocalDisk

kafka: Any = confluent_admin  # It does not export the names that it documents.


class Register(Protocol):
    def users(self) -> dict[str, list[Mechanism]]: ...
    def acls(self) -> Collection[Acl]: ...
    def set_password(self, name: str, password: bytes) -> None: ...
    def remove_password(self, name: str) -> None: ...
    def change_acls(self, acls: Collection[Acl], *, present: bool) -> None: ...


@contextmanager
def open_register(address: str, data_dir: Path | None) -> Iterator[Register]:
    if data_dir is None:
        yield _Running(Target(address))
        return
    require_owner(data_dir)
    with (
        claim_folder(data_dir, otherwise="leave out --data-dir") as layout,
        closing(open_metadata(LocalDisk(), layout)) as metadata,
    ):
        if (badge := read_badge(metadata)) and badge.has_arrived:
            raise InvalidArgument(
                f"{data_dir} is part of a cluster, which keeps the users; leave out --data-dir"
            )
        yield _Stopped(metadata)


class _Stopped:
    def __init__(self, metadata: MetadataStore) -> None:
        self._metadata = metadata

    def users(self) -> dict[str, list[Mechanism]]:
        users = load_rules(self._metadata).users
        return {name: [each.mechanism for each in keys] for name, keys in users.items()}

    def acls(self) -> Collection[Acl]:
        return load_rules(self._metadata).acls.all

    def set_password(self, name: str, password: bytes) -> None:
        salts = {mechanism: secrets.token_bytes(SALT_BYTES) for mechanism in Mechanism}
        keys = [
            Keys.of(mechanism, salt, ITERATIONS, mechanism.salted(password, salt, ITERATIONS))
            for mechanism, salt in salts.items()
        ]
        store_users(self._metadata, {name: keys})

    def remove_password(self, name: str) -> None:
        store_users(self._metadata, {name: ()})

    def change_acls(self, acls: Collection[Acl], *, present: bool) -> None:
        store_acls(self._metadata, acls, present=present)


class _Running:
    """By Kafka's own calls. A password is salted here, and never travels."""

    def __init__(self, target: Target) -> None:
        target.check()
        self._target = target
        self._client = kafka.AdminClient(base_config(target))

    def users(self) -> dict[str, list[Mechanism]]:
        found = self._wait(self._client.describe_user_scram_credentials())
        return {
            name: [Mechanism(each.mechanism.value) for each in user.scram_credential_infos]
            for name, user in found.items()
        }

    def acls(self) -> Collection[Acl]:
        everything = kafka.AclBindingFilter(ANY, None, ANY, None, None, ANY, ANY)
        answer = self._client.describe_acls(everything)
        if (error := answer.exception()) and _means_auth_is_off(error):
            return ()
        return list(map(_acl, self._wait(answer)))

    def set_password(self, name: str, password: bytes) -> None:
        kinds = [kafka.ScramCredentialInfo(kafka.ScramMechanism(m), ITERATIONS) for m in Mechanism]
        self._alter(
            [
                kafka.UserScramCredentialUpsertion(
                    name, kind, password, secrets.token_bytes(SALT_BYTES)
                )
                for kind in kinds
            ]
        )

    def remove_password(self, name: str) -> None:
        kinds = map(kafka.ScramMechanism, self.users()[name])
        self._alter([kafka.UserScramCredentialDeletion(name, kind) for kind in kinds])

    def change_acls(self, acls: Collection[Acl], *, present: bool) -> None:
        kind = kafka.AclBinding if present else kafka.AclBindingFilter
        change = self._client.create_acls if present else self._client.delete_acls
        for answer in change([kind(*acl) for acl in acls]).values() if acls else ():
            self._wait(answer)

    def _alter(self, changes: list[object]) -> None:
        for answer in self._client.alter_user_scram_credentials(changes).values():
            self._wait(answer)

    def _wait(self, answer: "Future[Any]") -> Any:
        try:
            return answer.result()
        except KafkaException as error:
            if _means_auth_is_off(error):
                raise InvalidArgument(
                    "this broker has auth off; turn it on, or stop the broker and use --data-dir"
                ) from None
            raise translate(error.args[0], topic="", target=self._target) from None


def _means_auth_is_off(error: BaseException) -> bool:
    return bool(error.args[0].code() == KafkaError.SECURITY_DISABLED)


def _acl(found: Any) -> Acl:
    where = (found.restype.value, found.name, found.resource_pattern_type.value)
    who = (found.principal, found.host)
    return Acl(*where, *who, found.operation.value, found.permission_type.value)
