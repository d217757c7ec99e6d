"""The ops that hold programs: compiled calls, loops, scans, branches and functions with custom derivatives."""
