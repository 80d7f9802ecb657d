"""`lockstep verify`: asks the same questions in other circumstances, and compares the answers."""
