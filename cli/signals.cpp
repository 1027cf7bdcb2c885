#include "cli/signals.hpp"

#include <pthread.h>

#include <csignal>
#include <thread>

#include "support/temporary.hpp"

namespace matmux::cli {

void clean_up_on_signals() {
  std::signal(SIGXFSZ, SIG_IGN);  // a write past the size limit then fails, and its draft is removed

  // A handler may not take locks, so every thread blocks these signals, and one waits for them.
  sigset_t endings;
  sigemptyset(&endings);
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction inherited{};
    ::sigaction(number, nullptr, &inherited);
    if (inherited.sa_handler != SIG_IGN) sigaddset(&endings, number);  // as nohup ignores a hang-up
  }
  ::pthread_sigmask(SIG_BLOCK, &endings, nullptr);
  std::thread([endings] {
    int number = 0;
    if (::sigwait(&endings, &number) != 0) return;
    TemporaryPath::remove_all();
    ::pthread_sigmask(SIG_UNBLOCK, &endings, nullptr);
    std::raise(number);  // so that the shell sees what ended the program
  }).detach();
}

}  // namespace matmux::cli
