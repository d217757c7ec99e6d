"""The intermediate representations that no backend owns: programs and scalar expressions, with their analyses."""
