"""What `blockscale bench` times: each operation beside the memory roof and its peers."""
