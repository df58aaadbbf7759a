"""What a session keeps between steps. One class for each kind of state owns its masks, writes and snapshots."""
