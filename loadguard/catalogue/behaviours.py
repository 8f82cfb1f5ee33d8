"""The versions in which a library does what a wrapper has to allow for."""

from loadguard.catalogue.schema import Gate

IS_VERSION_5 = Gate("transformers", ">=5")
RENAMES_WEIGHT_NORM_IN_A_HOOK = Gate("transformers", "<4.45")
INITIALISES_THE_ROOT_AGAIN = Gate("transformers", "<4.46")
RENAMES_KEYS_IN_PLACE = Gate("transformers", "<4.48")
MISREADS_REPEATED_NAMES = Gate("transformers", "<4.49")
TIES_THE_ROOT_ONLY = Gate("transformers", "<4.56")
LOOKS_UP_UNUSED_KEYS_ON_DISK = Gate("transformers", "<4.57")
UNDOES_A_RENAMING_TO_NOWHERE = Gate("transformers", ">=5.3")
COMPARES_TIED_WEIGHTS = Gate("transformers", ">=5.4")
