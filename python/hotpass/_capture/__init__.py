"""Runs Dynamo, which turns Python frames into graphs."""
