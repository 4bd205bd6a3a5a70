from headrace.records.kernel_twin import check_records as check_records
from headrace.records.kernel_twin import is_plain_batch as is_plain_batch
from headrace.records.kernel_twin import least_timestamp_delta as least_timestamp_delta
from headrace.records.kernel_twin import list_keys as list_keys
from headrace.records.kernel_twin import list_records as list_records
from headrace.records.kernel_twin import locate_fields as locate_fields
from headrace.records.kernel_twin import select_batches as select_batches
