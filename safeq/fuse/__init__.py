"""What `patch` does for its option `fuse`."""
