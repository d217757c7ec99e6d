"""The CPU backend: vectorized, multithreaded machine code that LLVM compiles at run time.

- `executable` compiles a program for `jit`, and `eager` runs single ops on large arrays.
- `rewrites` and `schedule` make the decisions that suit a CPU.
- `render` turns a kernel into an LLVM function, with the help of `loops`, `loop_body` and `instructions`. `gemm` and
  `sorting` hold the kernels that are not loop nests. `mathlib` and `scalar_math` expand the elementary functions,
  and `builder` writes the LLVM text.
- `calls` turns steps into calls of those kernels. `control_flow` renders each outermost loop or conditional as one
  function, with the help of `region_function` and `induction`.
- `runtime` and `threads` run the compiled kernels, on memory from `allocator` and `tapes`.

A *step* is one item of a plan, such as a kernel, a matrix product or a while loop. A *loop nest*, or *nest*, is a set
of nested loops around scalar expressions, and a loop's *extent* is its length. `compiler/kernels.py` defines these.

Every kernel is a native function `i64 (ptr arguments, i64 task, i64 thread)`. `arguments` points to an array of 64-bit
words, each a pointer or an integer. The work is split into *tasks*, which may run in parallel, and the function is
called once for each task. It returns 0 on success.

In this package a *lane* is always a SIMD lane, one element of a vector, and has nothing to do with `vmap`. The *vector
width* is the number of SIMD lanes in a vector.
"""
