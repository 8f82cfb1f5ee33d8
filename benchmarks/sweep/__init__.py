"""Load every architecture that builds, without and with loadguard, and compare it with an eager build."""
