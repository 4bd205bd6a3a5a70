from headrace.decoding.scan_twin import scan_avro as scan_avro
from headrace.decoding.scan_twin import scan_protobuf as scan_protobuf
