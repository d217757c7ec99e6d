"""From a program to kernels: simplify, narrow, fuse, and plan memory. Nothing here knows a backend."""
