"""Running a variant in another process, on another device or on another machine."""
