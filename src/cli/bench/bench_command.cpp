#include <algorithm>
#include <random>

#include "base/system.h"
#include "cli/bench/figures.h"
#include "cli/bench/pictures.h"
#include "cli/commands.h"
#include "cli/model_flags.h"
#include "cli/terminal.h"

namespace lanner {
namespace {

// Enough steps to reach every decode path; more would only lengthen a run on a CPU.
constexpr int kWarmupOutputLen = 16;

struct BenchSettings : ModelSettings {
  int input_len = 128;
  int output_len = 128;
  int concurrency = 1;
  std::optional<PictureSize> image_size;
  std::optional<int> num_prompts;
  std::optional<int> warmup_prompts;
  std::vector<std::string> adapter_names;
  uint64_t seed = 0;
  int repeats = 1;
  bool json = false;
  std::string url;
  std::string api_key;
  int remote_vocab_size = 32000;
};

Flags bench_flags(BenchSettings& settings) {
  constexpr int kMost = 1 << 24;
  return {
      number_flag("--input-len", settings.input_len, "Tokens in each prompt", 1, kMost),
      number_flag("--output-len", settings.output_len, "Tokens in each answer", 1, kMost),
      {"--image-size", Arity::kOne, "WxH", "Each prompt is a chat with such an image and --input-len digits",
       [&settings](const std::string& text) { settings.image_size = parse_picture_size(text); }},
      number_flag("--concurrency", settings.concurrency, "Requests in flight", 1, kMost),
      number_flag("--num-prompts", settings.num_prompts, "Requests to time (default 4 x concurrency)", 1,
                  kMost),
      number_flag("--warmup-prompts", settings.warmup_prompts, "Requests before them (default: concurrency)",
                  0, kMost),
      list_flag("--adapter-names", "NAME", settings.adapter_names,
                "Requests take these in turn, and MODEL is the base (default: those of --adapters)"),
      number_flag("--seed", settings.seed, "Chooses the prompts", 0),
      number_flag("--repeats", settings.repeats, "Runs, each with the next seed and a report of its own", 1,
                  kMost),
      switch_flag("--json", settings.json, true, "Print a JSON object for each run"),
      text_flag("--url", "URL", settings.url,
                "Load this OpenAI-compatible server; MODEL is its model's name"),
      secret(text_flag("--api-key", "KEY", settings.api_key, "With --url: the server's key"),
             "LANNER_BENCH_API_KEY"),
      number_flag("--vocab-size", settings.remote_vocab_size, "With --url: prompts use ids below this", 1),
  };
}

std::vector<Prompt> make_prompts(const BenchSettings& settings, int count, int vocab_size) {
  std::vector<Prompt> prompts;
  if (!settings.image_size) {
    for (auto& ids : random_prompts(count, settings.input_len, vocab_size, settings.seed))
      prompts.emplace_back(std::move(ids));
    return prompts;
  }
  std::mt19937_64 random(settings.seed);
  for (int i = 0; i < count; ++i) {
    std::string question(settings.input_len, '0');
    for (char& digit : question) digit = static_cast<char>('0' + random() % 10);
    const std::string picture = random_picture(*settings.image_size, random());
    prompts.emplace_back(Chat::from_user(question, {&picture, 1}));
  }
  return prompts;
}

std::vector<std::string> adapters_in_turn(const BenchSettings& settings) {
  std::vector<std::string> names = settings.adapter_names;
  std::ranges::replace(names, settings.model, std::string());
  if (!names.empty()) return names;
  for (const AdapterSource& adapter : settings.engine.adapters) names.push_back(adapter.name);
  return names;
}

template <typename Target>
Json measure(Target& target, const BenchSettings& settings, int vocab_size) {
  const int timed = settings.num_prompts.value_or(4 * settings.concurrency);
  const int warmup = settings.warmup_prompts.value_or(std::min(settings.concurrency, timed));
  const std::vector<Prompt> prompts = make_prompts(settings, timed + warmup, vocab_size);
  const std::vector<std::string> adapters = adapters_in_turn(settings);
  run_load(target, {std::span(prompts).last(warmup), std::min(settings.output_len, kWarmupOutputLen),
                    settings.concurrency, adapters});
  const auto timings = run_load(
      target, {std::span(prompts).first(timed), settings.output_len, settings.concurrency, adapters});
  Json report = summarize(timings, settings.output_len);
  if (const auto& size = settings.image_size) {
    report.set("images_per_s", timed / report["duration_s"].as_double())
        .set("image_size", fmt::format("{}x{}", size->width, size->height));
  }
  if (!adapters.empty()) report.set("adapters", std::ssize(adapters) - std::ranges::count(adapters, ""));
  return report.set("model", settings.model)
      .set("input_len", settings.input_len)
      .set("output_len", settings.output_len)
      .set("concurrency", settings.concurrency)
      .set("num_prompts", timed)
      .set("warmup_prompts", warmup)
      .set("seed", settings.seed);
}

void print_report(const Json& report, bool as_json) {
  if (as_json) return print_now(report.dump() + "\n");
  for (const auto& [key, value] : report.as_object()) {
    if (value.is_null()) continue;
    std::string text = value.is_string() ? value.as_string() : value.dump();
    if (value.is_number() && !value.is_integer()) text = fmt::format("{:.2f}", value.as_double());
    if (key.ends_with("_bytes")) text += fmt::format(" ({})", format_bytes(value.as_int()));
    print_now(fmt::format("{:<22}{}\n", key, text));
  }
}

// `describe` adds what the target knows of itself.
template <typename Target, typename Describe>
void report_runs(Target& target, BenchSettings settings, int vocab_size, Describe describe) {
  for (int run = 0; run < settings.repeats; ++run, ++settings.seed) {
    Json report = measure(target, settings, vocab_size);
    describe(report);
    print_report(report, settings.json);
    settings.warmup_prompts = 0;
  }
}

void bench_remote(const BenchSettings& settings) {
  const RemoteModel remote{settings.url, settings.model, settings.api_key};
  report_runs(remote, settings, settings.remote_vocab_size, [&](Json& report) {
    report.set("url", settings.url)
        .set("device", nullptr)
        .set("peak_memory_bytes", nullptr)
        .set("peak_cache_bytes", nullptr);
  });
}

void bench_in_process(const BenchSettings& settings) {
  Pipeline pipeline(settings.model, settings.engine, settings.chat_template_config());
  const ModelInfo& info = pipeline.info();
  if (settings.input_len + settings.output_len > info.session_len) {
    fail(ErrorKind::kContextTooLong, "--input-len {} and --output-len {} exceed the session of {} tokens",
         settings.input_len, settings.output_len, info.session_len);
  }
  // Before unloading, so that a caller can take a report's arrival as the end of its last request.
  report_runs(pipeline, settings, info.vocab_size, [&](Json& report) {
    const EngineStats stats = pipeline.stats();
    report.set("device", info.device)
        .set("dtype", info.dtype)
        .set("load_format", settings.engine.load_format)
        .set("prefix_caching", settings.engine.enable_prefix_caching)
        .set("max_batch_size", info.max_batch_size)
        .set("preemptions", stats.preemptions)
        .set("peak_memory_bytes", stats.peak_memory_bytes)
        .set("peak_cache_bytes", stats.peak_pages_in_use * stats.page_bytes);
  });
}

}  // namespace

Command bench_command() {
  const auto settings = std::make_shared<BenchSettings>();
  return {
      .name = "bench",
      .summary = "Measure the speed of a model, or of a server",
      .operands = {model_operand(settings->model)},
      .flags = bench_flags(*settings) + model_flags(*settings),
      .run = [settings] { settings->url.empty() ? bench_in_process(*settings) : bench_remote(*settings); }};
}

}  // namespace lanner
