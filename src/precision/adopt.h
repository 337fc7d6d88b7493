// Giving a live session other choices of precision.
#ifndef FR_PRECISION_ADOPT_H
#define FR_PRECISION_ADOPT_H

#include "session/session.h"

// Has later runs use a copy of these choices, while those in flight end with the old ones. The session keeps its
// profiles, what it has recorded and its statistics. Its profiles' engines are built first, and a failure changes
// nothing.
fr_status fr_session_adopt(ferrule_session *session, const fr_choices *choices);

#endif
