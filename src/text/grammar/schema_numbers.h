// Numbers in a schema, held to what xgrammar can spell.
#pragma once

#include "text/grammar/schema_merge.h"

namespace lanner::grammar {

// Narrows the bounds of a schema that has a `type`. Those that would then leave no number are dropped.
void fit_range(Json& schema, const UnenforcedHandler& on_unenforced);

// False if a constant holds an integer that xgrammar would round.
bool has_exact_integers(const Json& value);

}  // namespace lanner::grammar
