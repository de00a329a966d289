"""Many runs from one command: planning them, running them, and comparing them."""
