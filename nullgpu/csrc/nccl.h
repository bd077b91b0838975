// NCCL. No rank hears from another.
#pragma once

#include "streams.h"

#define COLLECTIVE(name, ...) \
  API(name, __VA_ARGS__, Stream* stream) { return ++count::collectives, launch(#name, stream); }
COLLECTIVE(ncclAllReduce, _, _, _, _, _, _) COLLECTIVE(ncclAllGather, _, _, _, _, _)
COLLECTIVE(ncclReduceScatter, _, _, _, _, _, _)
COLLECTIVE(ncclBroadcast, _, _, _, _, _, _) COLLECTIVE(ncclBcast, _, _, _, _, _)
COLLECTIVE(ncclReduce, _, _, _, _, _, _, _)
COLLECTIVE(ncclSend, _, _, _, _, _) COLLECTIVE(ncclRecv, _, _, _, _, _)
IGNORED(ncclGetUniqueId) CREATES(ncclCommInitRank) CREATES(ncclCommInitRankConfig) IGNORED(ncclGroupStart)
IGNORED(ncclGroupEnd)
IGNORED(ncclCommFinalize) IGNORED(ncclCommDestroy) IGNORED(ncclCommAbort)
API(ncclCommSplit, _, _, _, void** out) { return *out = handle(), 0; }
API(ncclCommGetAsyncError, _, int* out) { return *out = 0; }
