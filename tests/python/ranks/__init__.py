"""What the tests with several processes share."""
