from headrace_broker.tiers.file_io_twin import sync_files as sync_files
from headrace_broker.tiers.file_io_twin import write_files as write_files
