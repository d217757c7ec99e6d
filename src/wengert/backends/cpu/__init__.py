"""The CPU backend: vectorised, multithreaded machine code, made at run time through LLVM."""
