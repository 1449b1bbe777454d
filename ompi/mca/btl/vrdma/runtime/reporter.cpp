#include "runtime/reporter.hpp"

#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include "openmpi/messages.hpp"
#include "openmpi/mpi.hpp"
#include "openmpi/mpi_call.hpp"
#include "openmpi/other_btls.hpp"
#include "openmpi/parameters.hpp"
#include "parsing/text.hpp"
#include "reports/report.hpp"

namespace vrdma::mca::reporter {
namespace {

constexpr const char* at_finalize = "at finalize";

struct State {
    explicit State(Transport& its_transport) : transport(its_transport), observer(its_transport) {}

    Transport& transport;
    const Settings& settings = transport.services().settings;
    Observer observer;
    std::filesystem::path folder;  // absolute, as the program may change its own
    std::mutex mutex;
    bool told_of_stall = false;
    bool told_of_failure = false;
};

State* state = nullptr;
std::atomic<bool> asked = false;
std::atomic<bool> ending = false;
struct sigaction displaced {};
/// Sends SIGTERM again, for a rank that is outside MPI and so never gets to its report.
std::optional<timer_t> last_moment;

void write_file(const Report& report) {
    const std::filesystem::path file =
        state->folder / ("vrdma-" + std::to_string(job_of(report.me)) + '-' +
                         std::to_string(OPAL_PROC_MY_NAME.vpid) + ".json");
    const std::string draft = file.string() + ".part";
    try {
        std::filesystem::create_directories(state->folder);
        if (!(std::ofstream(draft) << report.json() << std::flush)) {
            throw std::system_error(errno, std::generic_category());
        }
        std::filesystem::rename(draft, file);
    } catch (const std::system_error& error) {
        warn({"no-report-file", {state->folder.string(), error.code().message()}});
        print(report.text());
    }
}

void give(const std::string& occasion, bool prints) {
    Report report(state->transport, state->observer);
    report.host = opal_process_info.nodename;
    report.job_ranks = ompi_proc_world_size();
    report.pml = chosen_pml();
    report.occasion = occasion;
    report.call = occasion != at_finalize ? mpi_call::name() : "";
    if (prints) {
        print(report.text());
    }
    if (!state->folder.empty()) {
        write_file(report);
    }
}

void give_in_trouble(const std::string& occasion) {
    give(occasion, state->settings.report || state->folder.empty());
}

/// Open MPI 4.1's launcher kills all of a node's ranks as soon as one has ended, so each leaves the
/// others time for their reports.
void terminate() {
    std::this_thread::sleep_for(Millis(400));
    kill(getpid(), SIGTERM);
}

int progress() {
    const std::unique_lock guard(state->mutex, std::try_to_lock);
    if (!guard) {
        return 0;
    }
    const Millis idle = state->observer.sample(now());
    const std::chrono::seconds limit = state->settings.report_stall;
    const bool is_stalled = limit.count() > 0 && idle >= limit;
    if (!std::exchange(state->told_of_stall, is_stalled) && is_stalled) {
        give_in_trouble("after " + std::to_string(limit.count()) + " s without progress");
        if (!state->folder.empty()) {
            warn({"stalled", {state->folder.string()}});
        }
    }
    if (asked.load(std::memory_order_relaxed) && asked.exchange(false)) {
        give_in_trouble("on a signal");
    }
    if (ending) {
        give_in_trouble("as the job is aborted");
        terminate();
    }
    return 0;
}

void on_signal(int number, siginfo_t* details, void* context) {
    asked = true;
    if ((displaced.sa_flags & SA_SIGINFO) != 0) {
        displaced.sa_sigaction(number, details, context);
    } else if (displaced.sa_handler != SIG_DFL && displaced.sa_handler != SIG_IGN) {  // NOLINT
        displaced.sa_handler(number);
    }
}

void on_termination(int /*number*/) {
    constexpr itimerspec half_a_second{{}, {0, 500'000'000}};
    timer_settime(*last_moment, 0, &half_a_second, nullptr);
    ending = true;
    // Outside MPI there will be no report, and the program must not wake and run on.
    while (!mpi_call::is_under_way()) {
        pause();
    }
}

/// Launchers end an aborted job with SIGTERM. A program that handles that itself is left to it.
void catch_termination() {
    struct sigaction action {};
    sigevent event{};
    event.sigev_notify = SIGEV_SIGNAL;
    event.sigev_signo = SIGTERM;
    sigaction(SIGTERM, nullptr, &action);
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the C library's macro
    if (timer_t timer{};
        action.sa_handler == SIG_DFL && timer_create(CLOCK_MONOTONIC, &event, &timer) == 0) {
        last_moment = timer;
        action.sa_handler = on_termination;
        action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART | SA_NODEFER);
        sigaction(SIGTERM, &action, nullptr);
    }
}

/// The program may have put a handler of its own in the place of ours.
void restore(int number, const void* ours, const struct sigaction& earlier) {
    struct sigaction present {};
    sigaction(number, nullptr, &present);
    if (reinterpret_cast<const void*>(present.sa_handler) == ours) {
        sigaction(number, &earlier, nullptr);
    }
}

}  // namespace

void start(Transport& transport) {
    const Settings& settings = transport.services().settings;
    if (!settings.reports()) {
        return;
    }
    state = new State(transport);
    mpi_call::prepare();
    if (!settings.report_dir.empty()) {
        state->folder = std::filesystem::absolute(settings.report_dir);
    }
    if (settings.report_signal != 0) {
        struct sigaction action {};
        action.sa_sigaction = on_signal;
        action.sa_flags = SA_SIGINFO | SA_RESTART;
        struct sigaction present {};
        sigaction(settings.report_signal, nullptr, &present);
        if (present.sa_sigaction != on_signal) {  // as it is in a later session
            sigaction(settings.report_signal, &action, &displaced);
        }
    }
    catch_termination();
    opal_progress_register(progress);
}

void on_failure() {
    if (state != nullptr) {
        const std::scoped_lock guard(state->mutex);
        if (!std::exchange(state->told_of_failure, true)) {
            give_in_trouble("on an error");
        }
    }
}

void stop() {
    if (state == nullptr) {
        return;
    }
    opal_progress_unregister(progress);
    give(at_finalize, state->settings.report);
    // The report's signal keeps its handler, so that one which comes late ends no rank.
    restore(SIGTERM, reinterpret_cast<const void*>(on_termination), {});
    if (ending) {
        terminate();
    } else if (last_moment) {
        timer_delete(*std::exchange(last_moment, std::nullopt));
    }
    delete std::exchange(state, nullptr);
}

void on_standing_aside(const std::string& why) {
    const bool is_asked = parsing::parse_switch(text_of_parameter("report")).value_or(false) ||
                          !parsing::tidy(text_of_parameter("report_dir")).empty();
    if (is_asked && OPAL_PROC_MY_NAME.vpid == 0) {
        print("vrdma report: other transports carry all of this job's data, as " + why + ".\n");
    }
}

}  // namespace vrdma::mca::reporter
