"""Takes a Dynamo graph through AOTAutograd to the core's IR."""
