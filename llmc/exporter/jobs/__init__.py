"""Runs a target's jobs: here, in worker processes, or on a Ray cluster.

Importing this package loads neither torch nor Ray, because every job on a cluster does so.
"""

from llmc.exporter.jobs.cluster import check_cluster
from llmc.exporter.jobs.scheduler import jobs_memory, run_jobs

__all__ = ["check_cluster", "jobs_memory", "run_jobs"]
