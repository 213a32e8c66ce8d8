"""Works out which module, phase and op each event on the host belongs to."""
