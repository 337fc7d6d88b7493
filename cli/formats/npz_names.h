// The names of arrays in a .npz file. They are paths to whatever unpacks the archive, so what is unsafe in a path is
// percent-encoded, as in a URL. Different names stay different.
#ifndef FR_CLI_NPZ_NAMES_H
#define FR_CLI_NPZ_NAMES_H

// Both give a string from malloc, or NULL if there is no memory.
char *npz_name_encode(const char *name);
char *npz_name_decode(const char *key);

#endif
