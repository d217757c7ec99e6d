"""The public transforms: grad, jvp, vmap, pmap, jit, control flow and custom derivatives."""
