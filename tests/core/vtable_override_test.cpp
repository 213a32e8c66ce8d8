#include "core/vtable_override.h"

#include <stdexcept>
#include <typeinfo>

#include "check.h"

using flopsx::any_override_failed;
using flopsx::VtableOverride;

#define SIX_METHODS(p)   \
  virtual void p##0() {} \
  virtual void p##1() {} \
  virtual void p##2() {} \
  virtual void p##3() {} \
  virtual void p##4() {} \
  virtual void p##5() {}

// These classes have external linkage, so that the compiler cannot devirtualize calls to them.
struct Source {
  virtual ~Source() = default;
  virtual int take(int amount) = 0;
  virtual int untouched() { return 7; }
  int not_virtual(int amount) { return amount; }
  SIX_METHODS(a);
  SIX_METHODS(b);
  SIX_METHODS(c);
  SIX_METHODS(d);
  virtual int past_the_copy(int amount) { return amount; }
};

struct Doubler : Source {
  int take(int amount) override { return 2 * amount; }
};

struct Tripler : Source {
  int take(int amount) override { return 3 * amount; }
};

namespace {

// Hides the object's class from the optimizer, as a library boundary does.
Source& opaque(Source& source) {
  Source* volatile pointer = &source;
  return *pointer;
}

struct Fixture {
  static inline Fixture* current = nullptr;

  Fixture() {
    current = this;
    any_override_failed = false;
  }

  static int add_one(Source* self, int amount) {
    return current->vtable.original(&Source::take, add_one)(self, amount) + 1;
  }

  bool has_failed_cleanly() { return any_override_failed && source.take(10) == 20; }

  VtableOverride<Source> vtable;
  Doubler doubler;
  Source& source = opaque(doubler);
};

bool reaches_override(Source& source) { return source.take(0) == 1; }

}  // namespace

TEST(an_override_changes_one_method_of_one_object_until_it_is_uninstalled) {
  Fixture f;
  Doubler other;
  for (int round = 0; round < 2; ++round) {
    CHECK(f.vtable.install(f.source, {{&Source::take, f.add_one}}, reaches_override));
    CHECK(f.source.take(10) == 21 && opaque(other).take(10) == 20);
    CHECK(f.source.untouched() == 7 && typeid(f.source) == typeid(Doubler));
    f.vtable.uninstall(f.source);
    CHECK(f.source.take(10) == 20);
  }
  CHECK(!any_override_failed);
}

TEST(an_override_of_a_method_that_is_not_virtual_is_refused_as_a_whole) {
  Fixture f;
  CHECK(
      !f.vtable.install(f.source, {{&Source::take, f.add_one}, {&Source::not_virtual, f.add_one}}));
  CHECK(f.has_failed_cleanly());
}

TEST(an_override_of_a_method_past_the_copied_slots_is_refused) {
  Fixture f;
  CHECK(!f.vtable.install(f.source, {{&Source::past_the_copy, f.add_one}}));
  CHECK(f.has_failed_cleanly() && f.source.past_the_copy(10) == 10);
}

TEST(an_override_whose_trial_fails_or_throws_is_undone_and_not_tried_again) {
  using Trial = bool (*)(Source&);
  for (const Trial trial : {Trial([](Source&) { return false; }),
                            Trial([](Source&) -> bool { throw std::runtime_error("refused"); })}) {
    Fixture f;
    CHECK(!f.vtable.install(f.source, {{&Source::take, f.add_one}}, trial));
    CHECK(f.has_failed_cleanly());
    CHECK(!f.vtable.install(f.source, {{&Source::take, f.add_one}}, reaches_override));
    CHECK(f.has_failed_cleanly());
  }
}

TEST(an_override_refuses_an_object_of_another_class) {
  Fixture f;
  Tripler tripler;
  CHECK(f.vtable.install(f.source, {{&Source::take, f.add_one}}));
  CHECK(!f.vtable.install(opaque(tripler), {{&Source::take, f.add_one}}));
  CHECK(any_override_failed && opaque(tripler).take(10) == 30);
  f.vtable.uninstall(f.source);
}
