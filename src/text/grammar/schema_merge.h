#pragma once

#include <functional>
#include <string_view>

#include "lanner/json.h"

namespace lanner::grammar {

// Told of each keyword that answers may break. It may throw.
using UnenforcedHandler = std::function<void(std::string_view what)>;

// Removes a keyword and gives its value, or null if it is absent.
Json take(Json& object, std::string_view key);

// One schema for the values that both allow: false if plainly none. Neither has $ref or allOf at its top.
Json merge_schemas(Json first, const Json& second, const UnenforcedHandler& on_unenforced);

}  // namespace lanner::grammar
