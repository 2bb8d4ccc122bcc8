"""Physical backout against compensation, on a checkout workload."""
