"""`headrace verify --objects`: reading evicted segments back, and checking their checksums."""

import asyncio

from headrace.errors import InvalidArgument
from headrace_broker.settings import Settings
from headrace_broker.tiers.bucket import Bucket, ObjectMissing, Upload
from headrace_broker.tools.verify.findings import DamageReport, RepairAction, VerifyReport


def check_objects(survey: VerifyReport, settings: Settings) -> None:
    """Add a finding for each evicted segment whose objects are missing or damaged.

    Raises `OSError` if object storage cannot be read.
    """
    if settings.object_store is None:
        raise InvalidArgument("--objects needs object_store; give the broker's --config")
    from headrace_broker.tiers.s3 import BlockingS3Bucket

    asyncio.run(_check(survey, BlockingS3Bucket(settings)))
    survey.objects_checked = True


async def _check(survey: VerifyReport, bucket: Bucket) -> None:
    for topic, path, segment in survey.evicted:
        assert segment.upload is not None
        try:
            await _read_through(bucket, segment.upload)
        except ObjectMissing as error:
            finding = DamageReport(
                problem=f"{error}; put it back, or remove this file to give the segment up",
                remedy=RepairAction.NONE,
                file=path,
                topic=topic,
                partition=segment.id.partition,
                start_offset=segment.id.base_offset,
                end_offset=segment.summary.end_offset,
            )
            survey.damage.append(finding)


async def _read_through(bucket: Bucket, upload: Upload) -> None:
    for number in range(len(upload.checksums)):
        await upload.read_part(bucket, number)
