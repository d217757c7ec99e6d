"""The backend-independent intermediate representations: programs and scalar expressions, with their analyses."""
