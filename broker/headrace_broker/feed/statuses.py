"""Maps Kafka error codes to HTTP statuses, which the feed also uses on its Unix socket."""

from headrace_broker.errors import ApiError, Code

_STATUS = {
    Code.INVALID_REQUEST: 400,
    Code.SASL_AUTHENTICATION_FAILED: 401,
    Code.TOPIC_AUTHORIZATION_FAILED: 403,
    Code.GROUP_AUTHORIZATION_FAILED: 403,
    Code.CLUSTER_AUTHORIZATION_FAILED: 403,
    Code.UNKNOWN_TOPIC_OR_PARTITION: 404,
    Code.GROUP_ID_NOT_FOUND: 404,
    Code.TOPIC_ALREADY_EXISTS: 409,
    Code.NON_EMPTY_GROUP: 409,
    Code.UNKNOWN_MEMBER_ID: 409,
    Code.COORDINATOR_NOT_AVAILABLE: 503,
    Code.OFFSET_OUT_OF_RANGE: 410,
    Code.UNKNOWN_TOPIC_ID: 410,
    Code.KAFKA_STORAGE_ERROR: 503,
    Code.LEADER_NOT_AVAILABLE: 503,
    Code.REQUEST_TIMED_OUT: 503,
    Code.NOT_LEADER_OR_FOLLOWER: 503,
    Code.NOT_COORDINATOR: 503,
    Code.COORDINATOR_LOAD_IN_PROGRESS: 503,
    Code.NOT_ENOUGH_REPLICAS: 503,
    Code.NOT_ENOUGH_REPLICAS_AFTER_APPEND: 503,
}


def http_status(refusal: ApiError) -> int:
    return _STATUS.get(refusal.code, 422)
