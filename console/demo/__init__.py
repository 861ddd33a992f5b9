"""The throwaway cluster of `corral demo`."""
