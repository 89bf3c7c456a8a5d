"""Runs three nodes under load, brings faults upon them, and checks that nothing acknowledged is lost."""
