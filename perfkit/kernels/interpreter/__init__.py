"""Triton's interpreter, with corrections. Import these files only in a process with TRITON_INTERPRET=1."""
