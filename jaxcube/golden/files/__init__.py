"""What a case is on disk: layouts, checksums and the manifest."""
