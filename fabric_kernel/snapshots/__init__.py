"""The content-addressed store of snapshots, and the moving of state between it and sandboxes."""

from fabric_kernel.snapshots.carrier import StateCarrier
from fabric_kernel.snapshots.chunks import ChunkWriter
from fabric_kernel.snapshots.manifest import FileEntry, Manifest, Summary
from fabric_kernel.snapshots.store import Store

__all__ = ["ChunkWriter", "FileEntry", "Manifest", "StateCarrier", "Store", "Summary"]
