"""The bundle format: the contract that the compiler writes and the runtime reads. It imports neither of them."""
