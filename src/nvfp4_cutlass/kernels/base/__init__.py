"""What all backends share: the call, the backend interface, configurations and argument structs."""
