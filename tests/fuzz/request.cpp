// The input is a line with a path, and then the body to post there. The proxy skims it, and the router
// answers it from a scripted pipeline.
#include "fuzz/harness.h"
#include "fuzz/scratch_folder.h"
#include "server/proxy/outline.h"
#include "server/router.h"

namespace lanner::fuzz {
namespace {

constexpr std::string_view kTemplate = R"(
{%- for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for message in messages %}<{{ message.role }}>{{ message.reasoning_content }}{{ message.content | trim }}
  {%- for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}<assistant>{{ '<think>' if enable_thinking is not false }}{% endif %})";

Pipeline make_pipeline() {
  const ScratchFolder folder;
  folder.write("chat_template.jinja", kTemplate);
  return Pipeline(folder.path());
}

}  // namespace

void run(std::string_view input) {
  static Pipeline pipeline = make_pipeline();
  static const ServerConfig config{
      .limits = {.choices = 3}, .enable_abort_handling = true, .allow_adapter_loading = true};
  ServedModel model(pipeline, config, "m", {.max_waiting_requests = 4}, nullptr);
  Router router(config);
  router.serve(model);

  const auto [path, body] = split(input, '\n');
  const HttpRequest request{.method = "POST", .path = std::string(path), .body = std::string(body)};
  accepts([&] { outline_of(request, config.limits); });
  if (router.screen(request)) return;
  const std::unique_ptr<Reply> reply = router.handle(request, {.wake = [] {}});
  for (bool is_first = true;; is_first = false) {
    const std::optional<HttpResponse> part = reply->poll();
    expect(part.has_value(), "a reply ends once its sequences have");
    expect(part->status < 500, "no request is the server's fault, but: " + part->body);
    if (!part->last) continue;
    if (is_first && part->body.starts_with('{'))
      expect(accepts([&] { Json::parse(part->body, 1024); }), "a whole reply is JSON");
    return;
  }
}

}  // namespace lanner::fuzz
